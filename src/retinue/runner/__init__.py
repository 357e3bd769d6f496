from retinue.runner.result import RunResult as RunResult
from retinue.runner.runner import Runner as Runner
from retinue.runner.scheduler import Scheduler as Scheduler
from retinue.runner.stream import RunStream as RunStream
from retinue.runner.tracing import Tracing as Tracing
