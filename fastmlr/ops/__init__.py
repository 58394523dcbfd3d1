"""Private. One file per op: argument checks, choice of back end, registration and autograd."""
