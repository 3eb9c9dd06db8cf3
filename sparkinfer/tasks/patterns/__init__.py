"""Personal data that has a fixed form, and so needs no model: addresses, and numbers that can be validated."""
