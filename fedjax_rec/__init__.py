"""Federated recommendation, with all clients batched and a whole round as one compiled JAX function."""

import gc
from importlib.metadata import version

# Importing JAX and pandas makes no garbage, and searching for some would take a quarter of the time.
_collecting = gc.isenabled()
gc.disable()
try:
    from fedjax_rec import aggregators, attacks, cohorts, methods, models, privacy, tasks, theory, uploads, vertical
    from fedjax_rec.data.dataset import Dataset
    from fedjax_rec.engine.arrays.features import Features
    from fedjax_rec.engine.arrays.outer import Outer
    from fedjax_rec.engine.interface.choosing import Clients, Cohort, Sampler
    from fedjax_rec.engine.interface.client import Client
    from fedjax_rec.engine.interface.method import Method
    from fedjax_rec.engine.interface.parameter import Parameter
    from fedjax_rec.engine.interface.parts import Outcome, Part, Tally
    from fedjax_rec.engine.interface.probe import Probe
    from fedjax_rec.engine.local.sam import sam_gradient
    from fedjax_rec.engine.local.tasks import History
    from fedjax_rec.engine.machine.devices import use_all_cores
    from fedjax_rec.engine.rounds.inspection import Inspection
    from fedjax_rec.engine.rounds.state import State
    from fedjax_rec.engine.scores.held_out import HeldOut
    from fedjax_rec.engine.simulator import Simulator
    from fedjax_rec.errors import InputError
    from fedjax_rec.evaluation.ranking import Ranking
    from fedjax_rec.key import Key
    from fedjax_rec.methods.sequence import SequenceMethod
    from fedjax_rec.runs.check import check
    from fedjax_rec.runs.export import export
    from fedjax_rec.runs.load_run import load_run
    from fedjax_rec.runs.planning.prepare import build, evaluate, load
    from fedjax_rec.runs.results.result import Result
    from fedjax_rec.runs.retrain import retrain
    from fedjax_rec.runs.run import run
    from fedjax_rec.studies.counterfactuals import counterfactuals
    from fedjax_rec.studies.forgetting.forget import forget
    from fedjax_rec.studies.report import report
    from fedjax_rec.studies.skew import skew
    from fedjax_rec.studies.sweep.sweep import load_sweep, sweep
    from fedjax_rec.studies.sweep.table import SweepTable
    from fedjax_rec.studies.tune.tune import tune
    from fedjax_rec.vertical.comparison import unlearn
finally:
    if _collecting:
        gc.enable()

__version__ = version("fedjax-rec")

__all__ = [
    "Client",
    "Clients",
    "Cohort",
    "Dataset",
    "Features",
    "HeldOut",
    "History",
    "InputError",
    "Inspection",
    "Key",
    "Method",
    "Outcome",
    "Outer",
    "Parameter",
    "Part",
    "Probe",
    "Ranking",
    "Result",
    "Sampler",
    "SequenceMethod",
    "Simulator",
    "State",
    "SweepTable",
    "Tally",
    "aggregators",
    "attacks",
    "build",
    "check",
    "cohorts",
    "counterfactuals",
    "evaluate",
    "export",
    "forget",
    "load",
    "load_run",
    "load_sweep",
    "methods",
    "models",
    "privacy",
    "report",
    "retrain",
    "run",
    "sam_gradient",
    "skew",
    "sweep",
    "tasks",
    "theory",
    "tune",
    "unlearn",
    "uploads",
    "use_all_cores",
    "vertical",
]
