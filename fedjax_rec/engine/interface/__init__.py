"""All that the author of a method meets."""

from .choosing import COHORT_RULE, COUNTS, Clients, Cohort, Sampler
from .client import SAMPLES, Client
from .contracts import check_alike, check_names, check_shapes, pair, with_measures
from .method import AFFINE, Method, affine, stepped_names
from .parameter import Parameter, Parameters, zeroed
from .parts import Aggregator, Part, UploadTransform, is_ours, vouched_for
from .population import Population, cohort_size
from .probe import FunctionProbe, Probe, Survey, Values, View
from .server import Server, Settings, Streams, may_be_on, weight_of
from .upload import Size, Upload
