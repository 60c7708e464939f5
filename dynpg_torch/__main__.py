"""`python -m dynpg_torch` is the `dynpg` command, in the form that torchrun needs."""

from dynpg_torch.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
