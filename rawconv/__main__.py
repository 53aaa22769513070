"""`python -m rawconv`."""

from rawconv.cli.main import main

if __name__ == "__main__":
    main(prog_name="rawconv")
