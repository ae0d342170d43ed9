"""The attacks, each a function of a trial. `registry` lists them."""
