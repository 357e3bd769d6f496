from retinue.runner.result import RunResult
from retinue.runner.runner import Runner
from retinue.runner.stream import RunStream
from retinue.runner.tracing import Tracing

__all__ = ["RunResult", "RunStream", "Runner", "Tracing"]
