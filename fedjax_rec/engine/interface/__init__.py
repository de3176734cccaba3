"""All that the author of a method meets."""

from fedjax_rec.engine.interface.client import SAMPLES, Client
from fedjax_rec.engine.interface.contracts import check_alike, check_names, check_shapes, pair, with_measures
from fedjax_rec.engine.interface.method import Method, stepped_names
from fedjax_rec.engine.interface.parameter import Parameter, zeroed
from fedjax_rec.engine.interface.parts import Aggregator, Part, UploadTransform, is_ours, vouched_for
from fedjax_rec.engine.interface.population import Population, cohort_size
from fedjax_rec.engine.interface.probe import FunctionProbe, Probe, Survey, Values, View
from fedjax_rec.engine.interface.server import Server, Settings, Streams, may_be_on, weight_of
from fedjax_rec.engine.interface.upload import Size, Upload
