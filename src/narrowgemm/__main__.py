from narrowgemm.cli.app import main

main()
