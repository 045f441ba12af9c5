from tests.kernels.random_kernels.runs import main

raise SystemExit(main())
