from recallrl.scripts.cli import main

main()
