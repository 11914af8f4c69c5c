from prorata_cli.main import main

main()
