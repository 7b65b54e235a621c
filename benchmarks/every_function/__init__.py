"""Every public function beside plain JAX. Five modules have `PAIRS`, which `timing` measures."""
