"""All that the author of a method meets."""

from .choosing import Clients, Cohort, Sampler
from .client import SAMPLES, Client
from .contracts import check_alike, check_names, check_shapes, pair, with_measures
from .method import AFFINE, Method, affine, stepped_names
from .parameter import Parameter, Parameters, zeroed
from .parts import (
    Aggregator,
    Outcome,
    Part,
    Tally,
    UploadTransform,
    is_ours,
    overrides,
    own_members,
    runs_on_tiles,
    vouched_for,
)
from .population import Population, cohort_size
from .privacy import NORM, QUANTILES, Privacy
from .probe import FunctionProbe, Probe, Survey, Values, View
from .server import Server, Settings, Streams, may_be_on, weight_of
from .silo import Silo, is_silo, whole_catalogue
from .upload import Size, Upload
