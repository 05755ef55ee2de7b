from .builders import BENCHMARKS as BENCHMARKS
from .config import SequenceConfig as SequenceConfig
from .contract import Benchmark as Benchmark
from .contract import generator_for as generator_for
from .model import SequenceModel as SequenceModel
