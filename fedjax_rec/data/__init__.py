"""From a file, a DataFrame or the generator to a split data set."""
