"""Where launches come from: our own launcher, CUPTI and HIP."""
