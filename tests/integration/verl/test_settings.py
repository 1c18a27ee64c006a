"""The settings in docs/trainers.md, against verl's own configuration."""

import re
import shlex
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from ranks import on_ranks
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

PAGE = (Path(__file__).parents[3] / "docs" / "trainers.md").read_text(encoding="utf-8")


@pytest.mark.gate
def test_the_complete_run_is_valid_and_turns_replay_on(model_folder):
    command = re.search(r"^python -m verl.trainer.main_ppo(.*?)```", PAGE, re.MULTILINE | re.DOTALL)[1]
    settings = shlex.split(command.replace("\\\n", "").replace("Qwen/Qwen3-30B-A3B", str(model_folder)))

    def check():
        with initialize_config_module("verl.trainer.config", version_base=None):
            config = compose("ppo_trainer", settings)
        validate_config(config, need_reference_policy(config), need_critic(config))
        assert config.actor_rollout_ref.rollout.enable_rollout_routing_replay
        # The adapter tells the reference from the actor by this.
        assert config.actor_rollout_ref.ref.fsdp_config.forward_only
        assert not config.actor_rollout_ref.actor.fsdp_config.forward_only
        stock = FSDPEngineWithLMHead.forward_backward_batch
        omega_conf_to_dataclass(config.actor_rollout_ref.model)
        assert FSDPEngineWithLMHead.forward_backward_batch.without_replay is stock

    on_ranks(check, 1)
