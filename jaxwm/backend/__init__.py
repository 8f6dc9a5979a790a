"""All that knows the hardware: the forms of convolutions, scans and products for each device."""
