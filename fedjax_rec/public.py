"""The names of `fedjax_rec`. The package imports them when the first is used."""

import fedjax_rec.aggregators as aggregators
import fedjax_rec.attacks as attacks
import fedjax_rec.cohorts as cohorts
import fedjax_rec.methods as methods
import fedjax_rec.models as models
import fedjax_rec.privacy as privacy
import fedjax_rec.tasks as tasks
import fedjax_rec.theory as theory
import fedjax_rec.uploads as uploads
import fedjax_rec.vertical as vertical

from .data.dataset import Dataset
from .engine.arrays.features import Features
from .engine.arrays.outer import Outer
from .engine.interface.choosing import Clients, Cohort, Sampler
from .engine.interface.client import Client
from .engine.interface.method import Method
from .engine.interface.parameter import Parameter
from .engine.interface.parts import Outcome, Part, Tally
from .engine.interface.probe import Probe
from .engine.local.sam import sam_gradient
from .engine.local.tasks import History
from .engine.machine.devices import use_all_cores
from .engine.rounds.inspection import Inspection
from .engine.rounds.state import State
from .engine.scores.held_out import HeldOut
from .engine.simulator import Simulator
from .errors import InputError
from .evaluation.ranking import Ranking
from .key import Key
from .methods.sequence import SequenceMethod
from .reports.tensorboard import TensorBoard
from .runs.check import check
from .runs.export import export
from .runs.export_model import export_model
from .runs.load_run import load_run
from .runs.planning.prepare import build, evaluate, load
from .runs.results.embeddings import Embeddings
from .runs.results.result import Result
from .runs.retrain import retrain
from .runs.run import run
from .studies.counterfactuals import counterfactuals
from .studies.forgetting.forget import forget
from .studies.over_time.over_time import over_time
from .studies.over_time.table import OverTime
from .studies.report import report
from .studies.skew import skew
from .studies.sweep.sweep import load_sweep, sweep
from .studies.sweep.table import SweepTable
from .studies.tune.tune import tune
from .vertical.comparison import unlearn

__all__ = [
    "Client",
    "Clients",
    "Cohort",
    "Dataset",
    "Embeddings",
    "Features",
    "HeldOut",
    "History",
    "InputError",
    "Inspection",
    "Key",
    "Method",
    "Outcome",
    "Outer",
    "OverTime",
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
    "TensorBoard",
    "aggregators",
    "attacks",
    "build",
    "check",
    "cohorts",
    "counterfactuals",
    "evaluate",
    "export",
    "export_model",
    "forget",
    "load",
    "load_run",
    "load_sweep",
    "methods",
    "models",
    "over_time",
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
