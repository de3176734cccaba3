"""From arguments to a simulator, or to a refusal."""

from .memory import TooLarge, check_generator_memory, check_memory, estimate
from .prepare import DataSource, MethodSource, gather_layers, load, loaded, make_simulator, open_data
from .refusals import check_new_run, check_no_audit
