from flux2_te.cli import main

main()
