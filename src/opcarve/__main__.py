from opcarve.cli.app import main

main()
