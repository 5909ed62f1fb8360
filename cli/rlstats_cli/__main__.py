from rlstats_cli.main import main

main()
