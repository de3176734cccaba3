"""A log cut into blocks of time, each tested after training on what came before."""
