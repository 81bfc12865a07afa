"""kiln's benchmarks. `./dev bench --help` tells how to run them."""
