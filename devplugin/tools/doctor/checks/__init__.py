"""Pure functions from facts to findings. `doctor.table` lists them."""
