"""The parts from which to build a variant of an agent, or a new one."""

from jaxwm.agents.base import Outcome, Predictor
from jaxwm.agents.core.agent import CoRe, CoreConfig
from jaxwm.agents.dreamer import Dreamer, DreamerConfig
from jaxwm.agents.mbpo.agent import MBPO, MBPOConfig
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState
from jaxwm.agents.plan2explore import Plan2Explore, Plan2ExploreConfig
from jaxwm.agents.planet import PlaNet, PlanetConfig
from jaxwm.agents.schedule import Budget, Job, Phase
from jaxwm.agents.tdmpc2 import TDMPC2, TDMPC2Config
from jaxwm.data.draws import Draw
from jaxwm.nn.distributions import Gaussian
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import masked_mean
from jaxwm.nn.rssm import RSSM, Latent
from jaxwm.planning.cem import Categorical, CEMConfig, Continuous
from jaxwm.planning.cem import plan as plan_cem
from jaxwm.planning.mppi import MPPIConfig
from jaxwm.planning.mppi import draw_noise as mppi_noise
from jaxwm.planning.mppi import plan as plan_mppi

__all__ = [
    "MBPO",
    "RSSM",
    "TDMPC2",
    "Budget",
    "CEMConfig",
    "Categorical",
    "CoRe",
    "Continuous",
    "CoreConfig",
    "Draw",
    "Dreamer",
    "DreamerConfig",
    "Gaussian",
    "Job",
    "Latent",
    "MBPOConfig",
    "MPPIConfig",
    "Network",
    "OptimiserConfig",
    "Outcome",
    "Phase",
    "PlaNet",
    "Plan2Explore",
    "Plan2ExploreConfig",
    "PlanetConfig",
    "Predictor",
    "TDMPC2Config",
    "TrainState",
    "masked_mean",
    "mppi_noise",
    "plan_cem",
    "plan_mppi",
]
