from mpbench.cli import main

main()
