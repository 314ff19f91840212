#!/bin/sh
# ganesha.sh RPCBIND GANESHA DIR has NFS-Ganesha serve DIR as /, on 127.0.0.1, with its
# default caches. The first two are trees of unpacked packages. It must run in network
# and mount namespaces of its own, with an empty /run. It prints its address when it is ready.
set -e
lib=lib/x86_64-linux-gnu
export LD_LIBRARY_PATH="$1/$lib:$1/usr/$lib:$2/$lib:$2/usr/$lib:$2/usr/lib/ganesha"

# Ganesha does not start without rpcbind, which insists on a user _rpc.
mkdir /run/rpcbind /run/ganesha
{ cat /etc/passwd; echo _rpc:x:65534:65534::/run/rpcbind:/bin/false; } >/run/passwd
mount --bind /run/passwd /etc/passwd
"$1/sbin/rpcbind" -f &
until [ -S /run/rpcbind.sock ]; do sleep 0.01; done

cat >/run/ganesha.conf <<END
NFS_CORE_PARAM {
	MNT_Port = 20048; Protocols = 3, 4; Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false;
	Mount_Path_Pseudo = true; Plugins_Dir = "$2/usr/$lib/ganesha";
}
NFSv4 { Graceless = true; RecoveryRoot = "/run/ganesha"; Only_Numeric_Owners = true; UseGetpwnam = true; }
NFS_KRB5 { Active_krb5 = false; }
EXPORT {
	Export_Id = 1; Path = "$3"; Pseudo = /; Access_Type = RW; Squash = No_Root_Squash; SecType = sys;
	FSAL { Name = VFS; }
}
END
{
	until grep -qs 'NFS SERVER INITIALIZED' /run/ganesha.log; do sleep 0.01; done
	echo 127.0.0.1:2049
} &
exec "$2/usr/bin/ganesha.nfsd" -F -f /run/ganesha.conf -L /run/ganesha.log -p /run/ganesha.pid
