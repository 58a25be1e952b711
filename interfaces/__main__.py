from interfaces.commands.main import main

main()
