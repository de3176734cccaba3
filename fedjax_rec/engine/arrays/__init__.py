"""Operations on padded arrays, in the forms that XLA runs fastest."""
