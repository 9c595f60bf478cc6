from rollick.cli import main

main()
