"""stable-baselines3's policies, from PyTorch and through both of its ONNX exporters."""

import numpy as np
import pytest

import fusemlp as fm
from cases import assert_close

pytest.importorskip("stable_baselines3")
pytestmark = pytest.mark.filterwarnings("ignore")

import torch  # noqa: E402
from gymnasium import spaces  # noqa: E402
from stable_baselines3 import dqn, ppo, sac, td3  # noqa: E402

OBSERVATIONS = spaces.Box(-np.inf, np.inf, (2, 3))
BOX = spaces.Box(np.float32([-2, 0]), np.float32([2, 500]))
POLICIES = {
    "ppo": (ppo, BOX, {}),
    "ppo_discrete": (ppo, spaces.Discrete(4), {}),
    "ppo_binary": (ppo, spaces.MultiBinary(3), {}),
    "ppo_squashed": (ppo, BOX, {"use_sde": True, "squash_output": True}),
    "sac": (sac, BOX, {}),
    "sac_sde": (sac, BOX, {"use_sde": True}),
    "td3": (td3, BOX, {}),
    "dqn": (dqn, spaces.Discrete(3), {}),
}
X = np.float32(np.random.default_rng(0).normal(size=(60, 2, 3)))
X *= np.geomspace(0.01, 100, 60, dtype=np.float32)[:, None, None]
ROWS = X.reshape(60, -1)


def policy_of(library, actions, settings, observations=OBSERVATIONS):
    torch.manual_seed(0)
    policy = library.MlpPolicy(observations, actions, lambda _: 1e-3, net_arch=[9, 8], **settings)
    for name, weights in policy.named_parameters():
        if "log_std" not in name:
            torch.nn.init.normal_(weights, std=0.5)
    return policy


class Exportable(torch.nn.Module):
    """The wrapper that the library's guide to exporting gives for a policy or an actor."""

    def __init__(self, name):
        super().__init__()
        policy = policy_of(*POLICIES[name])
        self.inner = policy.actor if name.startswith("sac") else policy

    def forward(self, observations):
        return self.inner(observations, deterministic=True)


def assert_acts_as(net, wrapper):
    actions = wrapper(torch.tensor(X))
    actions = actions[0] if isinstance(actions, tuple) else actions
    assert_close(net.predict(ROWS), actions.detach().numpy(), "float32")


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_predicts_the_actions_that_the_environment_gets(name):
    net = fm.from_torch(policy := policy_of(*POLICIES[name]))
    assert policy.training
    assert_close(net.predict(ROWS), policy.predict(X, deterministic=True)[0], "float32")
    if policy.action_space is BOX:
        net.fit(ROWS, 1e4 * ROWS[:, :2], epochs=20, optimizer=fm.Adam(0.1))
        assert all(map(BOX.contains, np.float32(net.predict(ROWS))))


@pytest.mark.parametrize("name", ["ppo", "ppo_discrete", "sac"])
def test_a_wrapper_and_its_trace_give_their_own_actions(name):
    assert_acts_as(fm.from_torch(wrapper := Exportable(name).eval()), wrapper)
    traced = torch.jit.freeze(torch.jit.trace(wrapper, example := torch.tensor(X[:2])))
    assert_acts_as(fm.from_torch(traced, example), wrapper)


def test_an_actor_gives_its_squashed_mean():
    wrapper = Exportable("sac")
    assert_acts_as(net := fm.from_torch(wrapper.inner), wrapper)
    assert net.hidden == (fm.Dense(9), fm.Dense(8), fm.Dense(2, "tanh"))


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [(x, False) for x in [*POLICIES][:6]] + [(x, True) for x in ("ppo", "ppo_discrete", "sac")],
)
def test_an_exported_policy_gives_its_actions(name, dynamo, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    # torch.export cannot follow the checks of a distribution's arguments.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", not dynamo)
    wrapper, path = Exportable(name).eval(), tmp_path / "policy.onnx"
    torch.onnx.export(wrapper, (torch.tensor(X[:1]),), path, dynamo=dynamo, verbose=False)
    assert_acts_as(fm.from_onnx(path), wrapper)


@pytest.mark.parametrize("shape", [(3, 4, 5), (4, 5, 3)])
def test_images_are_read_in_the_order_of_the_example(shape):
    policy = policy_of(ppo, spaces.Discrete(4), {}, spaces.Box(0, 255, (3, 4, 5), np.uint8))
    images = np.random.default_rng(0).integers(0, 256, (50, *shape), np.uint8)
    actions = fm.from_torch(policy, images[:1]).predict(images.reshape(50, -1))
    assert np.array_equal(actions, policy.predict(images, deterministic=True)[0])
    with pytest.raises(ValueError, match="as the environment gives them"):
        fm.from_torch(policy)


def test_what_one_network_cannot_do_is_refused_by_name():
    with pytest.raises(ValueError, match="several choices"):
        fm.from_torch(policy_of(ppo, spaces.MultiDiscrete([2, 3]), {}))
    with pytest.raises(ValueError, match="Discrete observations"):
        fm.from_torch(policy_of(ppo, BOX, {}, spaces.Discrete(5)))
    sampling = Exportable("ppo")
    sampling.forward = lambda x: sampling.inner(x)
    with pytest.raises(ValueError, match="it is random"):
        fm.from_torch(sampling)
