from fedwitness.cli import main

main()
