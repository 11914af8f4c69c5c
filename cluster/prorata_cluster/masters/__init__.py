"""The masters of `masters:`. Each is a process outside Ray, which its machine's nanny keeps."""
