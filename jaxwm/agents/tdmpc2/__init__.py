"""TD-MPC2 (Hansen et al. 2024): plan a few steps in a latent model, and let Q value the rest."""

from jaxwm.agents.tdmpc2.agent import TDMPC2, TDMPC2Config

__all__ = ["TDMPC2", "TDMPC2Config"]
