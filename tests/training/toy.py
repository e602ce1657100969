"""A builder with a reward that a tiny model can learn: begin with a letter from a to m."""

from concurrent.futures import Future

from larm.common.records import Status, Verdict
from larm.common.registry import registry
from larm.data.builders.kodcode_builder import KodCodeBuilder
from larm.data.envs.kodcode_env import KodCodeEnv


class ToyEnv(KodCodeEnv):
    def submit(self, task, reply):
        future = Future()
        future.set_result(Verdict(Status.PASSED if "a" <= reply.strip() < "n" else Status.FAILED))
        return future


@registry.register_builder("toy")
class ToyBuilder(KodCodeBuilder):
    def resolve_config(self, config):
        return config

    def get_env_cls(self):
        return ToyEnv


TOY = ["imports=tests.training.toy", "data.name=toy", "data.verify=false", "rl.learning_rate=3e-3"]
