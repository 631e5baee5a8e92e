"""The public path of `private_ray`."""
