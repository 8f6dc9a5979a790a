"""The settings of CoRe and its baselines, and which of them contradict each other or do nothing."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, ClassVar

from jaxwm.agents.base import AgentConfig
from jaxwm.agents.core.model import IF_TRAINED, CoreLossConfig, CoreModelConfig
from jaxwm.agents.core.perception import ViewConfig
from jaxwm.agents.parts.actor_critic import ActorConfig, CriticConfig
from jaxwm.agents.parts.model_free import network_settings
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.sac import EntropyConfig, SoftConfig
from jaxwm.aliases import Settings
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import CLEAN_IMAGE, Spec
from jaxwm.errors import UserError
from jaxwm.key_rules import FOR_IMAGES, Needs
from jaxwm.models.gated_encoder import EncoderConfig
from jaxwm.models.layers import Activation
from jaxwm.settings import Fraction, NonNegative

_HIDDEN = (1024, 1024, 1024)
_IF_MODEL = Needs("model.kind", none_of=("none",))
_IF_SCALED = Needs("loss.contrastive")
_IF_SHARED = Needs("critic_trains_encoder")


@dataclasses.dataclass(frozen=True)
class CurlConfig:
    """The `agent.curl` section."""

    # Also trains the convolutions to match two crops of a frame.
    enabled: bool = False
    # The share by which CURL's encoder of the second crop moves towards the learned one.
    target_rate: Fraction = 0.05
    optimiser: OptimiserConfig = OptimiserConfig(1e-3)


@dataclasses.dataclass(frozen=True)
class CoreSettings(SoftConfig, AgentConfig):
    """Everything of `CoreConfig` but how to build the agent."""

    # The activation of the world model, and of the network for vectors.
    activation: Activation = "elu"
    # The critics' gradient reaches the encoder and the filter.
    critic_trains_encoder: bool = True
    # Adds this times each kernel to the gradient of the model's loss.
    weight_decay: Annotated[NonNegative, IF_TRAINED] = 0.0
    view: Annotated[ViewConfig, FOR_IMAGES] = ViewConfig()
    encoder: EncoderConfig = EncoderConfig()
    model: Annotated[CoreModelConfig, _IF_MODEL] = CoreModelConfig()
    loss: Annotated[CoreLossConfig, _IF_MODEL] = CoreLossConfig()
    curl: Annotated[CurlConfig, Needs("curl.enabled")] = CurlConfig()
    optimiser: Annotated[OptimiserConfig, IF_TRAINED] = OptimiserConfig(3e-4, clip=10.0)
    scale_optimiser: Annotated[OptimiserConfig, _IF_SCALED, _IF_MODEL] = OptimiserConfig(
        2e-3, clip=10.0
    )
    encoder_optimiser: Annotated[OptimiserConfig, _IF_SHARED] = OptimiserConfig(3e-4, clip=100.0)
    actor: ActorConfig = ActorConfig(_HIDDEN, period=1, optimiser=OptimiserConfig(1e-3, clip=10.0))
    critic: CriticConfig = CriticConfig(
        _HIDDEN, target_period=1, optimiser=OptimiserConfig(1e-3, clip=100.0)
    )
    entropy: EntropyConfig = EntropyConfig(
        log_std_range=(-10.0, 2.0),
        initial_log_std=-4.0,
        mean_limit=5.0,
        max_temperature=20.0,
        optimiser=OptimiserConfig(1e-3, beta1=0.5, clip=1.0),
    )

    takes_raw_inputs: ClassVar[bool] = False
    benchmarks: ClassVar[tuple[str, ...]] = ("dmc/*",)
    reads_clean_image: ClassVar[bool] = True
    acting_keys: ClassVar[tuple[str, ...]] = ("agent.precision", "agent.encoder.convolution")
    exploring_keys: ClassVar[tuple[str, ...]] = ()

    @property
    def trains_model(self) -> bool:
        """Whether there is a world model with a loss of its own."""
        return self.model.kind != "none" and self.loss.trains_model

    def check(self) -> None:
        """Refuses an encoder that nothing trains, and switches that exclude each other."""
        loss = self.loss
        model = self.model
        without_probe = dataclasses.replace(loss, pixels=0) if loss.pixels_as_probe else loss
        by_model = self.trains_model and without_probe.trains_model
        by_curl = self.curl.enabled and model.kind == "none" and self.encoder.gate == "off"
        if not (self.critic_trains_encoder or by_curl or by_model):
            raise UserError("nothing would train the encoder; set agent.critic_trains_encoder")
        if self.curl.enabled and not (self.view.random_crop and self.view.has_room):
            raise UserError("agent.curl needs agent.view.random_crop, with room to move the crop")
        if loss.divergence == "likelihood" and (model.classes or not model.propagate_means):
            raise UserError(
                "agent.loss.divergence=likelihood needs agent.model.propagate_means, and no classes"
            )

    def defaults_for(self, env: EnvConfig) -> Settings:
        return self.view.defaults_for(env, "agent.view", "agent.encoder.keep_edges")

    def describe_image(self, shape: tuple[int, ...]) -> str:
        return self.view_for([shape]).describe(shape)

    def view_for(self, shapes: Sequence[tuple[int, ...]]) -> ViewConfig:
        """The view of frames of `shapes`. CURL compares two crops, so it shifts even small ones."""
        is_still = self.view.padding is None and not all(map(self.view.shift, shapes))
        if self.curl.enabled and is_still:
            return dataclasses.replace(self.view, padding=1)
        return self.view

    def require_fitting(self, spec: Spec) -> None:
        """Refuses parts that need frames where there are none, and frames that no part reads."""
        shapes = {entry.key: entry.shape for entry in spec.images}
        clean = shapes.pop(CLEAN_IMAGE, None)
        decodes = self.trains_model and self.loss.pixels
        parts = {
            "loss.pixels": decodes,
            "curl": self.curl.enabled,
            "encoder.gate": self.encoder.gate != "off",
        }
        if not shapes and (name := next(filter(parts.get, parts), None)):
            raise UserError(f"agent.{name} needs an image, and this environment shows none")
        if clean and not (decodes and list(shapes.values()) == [clean]):
            raise UserError(
                f"{CLEAN_IMAGE!r} is the decoder's target, so it needs agent.loss.pixels and one "
                "other image of its shape"
            )

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = {"agent.critic.trunk_target_rate": "the critics read the learned encoder"}
        if not self.view.has_room:
            keys["agent.view.random_crop"] = "the crop cannot move"
        if self.model.kind == "none" and not spec.vectors:
            keys["agent.activation"] = "no layer has it"
        return keys

    def weight_settings(self, spec: Spec) -> dict[str, Settings]:
        encoder = {
            f"agent.encoder.{key}": getattr(self.encoder, key)
            for key in ("strides", "padded", "gate", "keep_edges")
        }
        model = {"agent.activation": self.activation, "agent.model.classes": self.model.classes}
        encoder["agent.view.crop"] = self.view.crop
        for key in ("propagate_means", "control_means"):
            model[f"agent.model.{key}"] = getattr(self.model, key)
        own = dict.fromkeys(("vectors", "embedding", "cell", "posterior", "prior"), model)
        return network_settings(self) | own | {"encoder": encoder, "gate": encoder}
