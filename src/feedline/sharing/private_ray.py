"""The public path of `private_ray`, which starts a Ray instance that stays on this machine."""

from feedline.data.sharing.private_ray import private_ray

__all__ = ["private_ray"]
