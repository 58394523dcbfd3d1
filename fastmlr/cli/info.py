from fastmlr.terminal import print_table


def info() -> None:
    """Show the back ends that are built, the instruction set and the GPU."""
    from fastmlr.testing import describe_installation

    print_table(["", "this installation"], describe_installation().items(), text_columns=2)
