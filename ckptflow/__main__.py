from ckptflow.cli.main import main

main()
