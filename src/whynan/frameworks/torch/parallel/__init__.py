"""What a replay must know about `torch.distributed`: its collectives, and the wrappers that issue them."""
