"""The weight gradient on Hopper: a long sum over pixels, split across the chip and added in a fixed order."""
