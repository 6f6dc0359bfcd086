from ckptcompat.cli import main

main()
