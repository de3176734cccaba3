"""`python -m fedjax_rec` is `fedjax-rec`."""

from fedjax_rec.cli.main import main

main()
