from swarmfit.cli.train import run_console_script

if __name__ == "__main__":
    run_console_script()
