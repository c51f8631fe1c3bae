module dlock.invalid/dlock/clientgo

go 1.23.0

require (
	dlock.invalid/dlock v0.1.0
	k8s.io/apimachinery v0.32.0
	k8s.io/client-go v0.32.0
)

replace dlock.invalid/dlock => ../
