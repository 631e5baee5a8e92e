echo "$1" > "$2/x"
echo "loss=$(($1 * 2))"
[ "$1" != 2 ] || exit 1
echo "loss=$1"
