from flux2_te.cli import run

run()
