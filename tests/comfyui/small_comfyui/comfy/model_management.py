class InterruptProcessingException(Exception):
    pass


def free_memory(size, device):
    pass
