"""Mutation tests: each fault is patched into a real script, and the test that is listed with it must fail."""

import pytest
import test_actor_critic as actor_critic
import test_policy_gradient as policy_gradient
import test_value_family as value_family
from harness import SCRIPTS, load_patched_script

MAKE_BATCH = "batch = agent.make_batch(rollout)"
UPDATE_STATISTICS = "agent.normalizer.update_statistics(rollout.obs)"
NEWLINE = "\n" + " " * 16
VALUE_MISMATCH = "Not equal to tolerance"
MUTATIONS = {  # original source, replacement, and a pattern for the expected assertion message
    "no_termination_mask": (" * (1 - batch.terminated)", "", VALUE_MISMATCH),
    "maximum_for_minimum": ("torch.minimum", "torch.maximum", VALUE_MISMATCH),
    "target_with_gradient": ("@torch.no_grad()  # the target is a constant", "#", "requires_grad"),
    "alpha_with_gradient": ("self.log_alpha.detach().exp()", "self.log_alpha.exp()", "is None"),
    "mean_over_batch": ("advantage.mean(1,", "advantage.mean(0,", VALUE_MISMATCH),
    "truncation_as_termination": ("(1 - rollout.terminated)", "(1 - rollout.done)", VALUE_MISMATCH),
    "statistics_before_batch": (MAKE_BATCH, UPDATE_STATISTICS + NEWLINE + MAKE_BATCH, VALUE_MISMATCH),
    "statistics_before_update": (MAKE_BATCH, MAKE_BATCH + NEWLINE + UPDATE_STATISTICS, "< 1e-07"),
    "nonzero_initial_actor": ("gain=0)", "gain=0.01)", VALUE_MISMATCH),  # changes only the first rollout's ratio
}
PPO_SCRIPTS = "ppo recurrent_ppo masked_ppo"
DETECTING_TESTS = [
    ("dqn", "no_termination_mask", value_family.test_td_target_is_exact_and_has_no_gradient),
    ("dqn", "target_with_gradient", value_family.test_td_target_is_exact_and_has_no_gradient),
    ("d3qn", "mean_over_batch", value_family.test_dueling_mean_is_over_actions),
    ("ddpg td3 sac", "no_termination_mask", actor_critic.test_td_target_uses_minimum_of_target_critics),
    ("td3", "maximum_for_minimum", actor_critic.test_td_target_uses_minimum_of_target_critics),
    ("td3 sac", "target_with_gradient", actor_critic.test_critic_loss_is_mse_to_constant_target),
    ("sac", "alpha_with_gradient", actor_critic.test_alpha_is_trained_only_toward_target_entropy),
    ("a2c", "truncation_as_termination", policy_gradient.test_gae_distinguishes_termination_from_truncation),
    ("ppo", "maximum_for_minimum", policy_gradient.test_policy_loss_clips_ratio),
    (PPO_SCRIPTS, "statistics_before_batch", policy_gradient.test_first_ratio_is_one_for_policy_that_acted),
    ("ppo masked_ppo", "nonzero_initial_actor", policy_gradient.test_first_ratio_is_one_for_policy_that_acted),
    ("ppo", "statistics_before_update", policy_gradient.test_first_ratio_is_one_for_policy_that_acted),
]


@pytest.mark.parametrize(
    ("name", "mutation", "test"),
    [
        pytest.param(name, mutation, test, id=f"{name}-{mutation}")
        for names, mutation, test in DETECTING_TESTS
        for name in names.split()
    ],
)
def test_mutant_is_detected(name, mutation, test):
    original, replacement, message_pattern = MUTATIONS[mutation]
    mutant = load_patched_script(SCRIPTS[name], (original, replacement))
    mutant.__name__ = name
    with pytest.raises(AssertionError, match=message_pattern):
        test(mutant)
