// Each goroutine outgrows its stack several times, and one recovers from a panic.
package main

import "fmt"

//go:noinline
func deep(n, step int) int {
	var pad [256]int
	pad[n%256] = step
	if n == 0 {
		return 0
	}
	return deep(n-1, step) + pad[n%256]
}

//go:noinline
func recovers() (result int) {
	defer func() { recover(); result = 42 }()
	panic("planted")
}

func main() {
	results := make(chan int)
	for i := 0; i < 4; i++ {
		go func() { results <- deep(50, 13) }()
	}
	fmt.Println(<-results+<-results+<-results+<-results, recovers())
}
