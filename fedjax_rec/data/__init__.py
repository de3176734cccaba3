"""From a file, a DataFrame or the generator to a split data set."""

from fedjax_rec.data.dataset import CANDIDATES, NOTHING_HELD_OUT, Dataset, ItemLists
from fedjax_rec.data.hashing import mix, uniform
from fedjax_rec.data.keys import DATA_KEYS, OF_ALL_DATA, OF_FILES, OF_SYNTHETIC, OF_TABLES
from fedjax_rec.data.readers.text import File, Text, read_text, reading
from fedjax_rec.data.sources.opening import DATAFRAME, MATRIX, SYNTHETIC, open_source
from fedjax_rec.data.split import CHECK, TEST, TRAIN, VALIDATION
