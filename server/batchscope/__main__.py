from batchscope.cli.main import main

main()
